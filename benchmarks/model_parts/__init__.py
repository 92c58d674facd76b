"""The parts of models.py, and the architectures that they share."""
