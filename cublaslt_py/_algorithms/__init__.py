"""The algorithm table: what each provider can run a product with, and its default."""
