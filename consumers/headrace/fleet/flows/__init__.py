"""What carries out the steps that flows have built in."""
