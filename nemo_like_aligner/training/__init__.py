"""The training loop, checkpoint manager, metrics logger, memory plan and critic."""
