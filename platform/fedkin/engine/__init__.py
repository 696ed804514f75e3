"""The engine runs many clients' training and prediction.

The eager path serves one client at a time in plain PyTorch. The stacked path serves many as one
computation, and must give the same results. `runner.Engine` chooses between them.
"""
