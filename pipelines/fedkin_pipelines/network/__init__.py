"""How bytes reach real sites: NVIDIA FLARE, with its keys, its processes and a job that only relays."""
