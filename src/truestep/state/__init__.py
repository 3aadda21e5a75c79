"""The state in a user's objects, inside and outside `state_dict()`: finding, keeping, saving it."""
