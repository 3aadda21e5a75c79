"""Ranks and their process group, and the model under DDP, ZeRO and FSDP."""
