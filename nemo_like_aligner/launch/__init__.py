"""Starting and supervising rank processes, locally or under torchrun and srun."""
