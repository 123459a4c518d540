"""What a rank needs around it: its device, its peers, its log, and signals."""
