"""From conversations to a model's inputs, labels and batches."""
