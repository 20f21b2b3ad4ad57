"""SteerLM: preparing labelled conversations, and labelling more with a reward server."""
