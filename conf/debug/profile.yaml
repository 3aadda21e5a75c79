# torch.profiler over a few updates, after a few to warm up.
name: profile
updates: 10
