"""What the teacher sees, where it runs, and how it scores."""
