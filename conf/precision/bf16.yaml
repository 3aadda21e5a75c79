# Training under bfloat16 autocast. Weights and evaluation stay in fp32.
name: bf16
