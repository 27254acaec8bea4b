"""The loop that searches and confirms, and what it would cost."""
