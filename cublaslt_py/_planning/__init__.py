"""From a call's signature to its steps. Runs once per signature."""
