"""The rehearsal, which tries the guarantees on the user's own objects with the real Trainer."""
