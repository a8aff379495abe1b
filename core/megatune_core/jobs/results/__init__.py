"""What a job leaves behind: its checkpoints and curves, the space that they take, and what still needs them."""
