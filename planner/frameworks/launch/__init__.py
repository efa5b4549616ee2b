"""What the frameworks share in writing a snippet to paste."""
