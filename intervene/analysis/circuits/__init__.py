"""Circuits: the edges between a transformer's heads and MLPs, and what reads and writes a subspace.

A *writer* adds to the residual stream: the input, a head or an MLP. A *reader* takes the stream as
its input: a head's query, key or value, an MLP, or the logits. An *edge* joins a writer to a later
reader.
"""
