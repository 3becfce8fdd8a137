"""The DAS paper's first experiment: does a network compute (w = x) = (y = z) as a tree?"""
