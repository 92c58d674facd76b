"""From saved results to the manual's tables and charts. None of this needs a GPU or torch."""
