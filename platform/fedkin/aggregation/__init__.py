"""What becomes of the weights that clients send.

    at the client:  compress → encode                      (`uplink`)
    at the server:  forge → clip → aggregate → add noise   (`stages`)

Where no stage needs single updates, each host adds them up as they arrive (`aggregators`).
"""
