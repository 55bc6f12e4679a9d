"""What is installed, what works, and the fix for what does not."""
