# No instruments.
name: none
