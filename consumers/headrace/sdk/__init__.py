"""What workflow authors write against."""
