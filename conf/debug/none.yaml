# No debugging aids.
name: none
