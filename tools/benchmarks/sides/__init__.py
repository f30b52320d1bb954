"""What runs inside the measured processes: rankwise and its two peers, behind functions of the same names."""
