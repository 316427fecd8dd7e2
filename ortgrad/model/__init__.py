"""The user's model: its parameters, the edits made for training, and its export."""
