"""The controls that an audit sets beside an alignment's score."""
