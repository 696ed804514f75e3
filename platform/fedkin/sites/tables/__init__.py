"""Tables as the data of real sites: how their columns, labels and preprocessing are agreed."""
