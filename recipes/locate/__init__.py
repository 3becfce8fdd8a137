"""Does `iv.locate` find what an exhaustive sweep finds, and do seeds agree?"""
