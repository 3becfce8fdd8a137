"""The DAS paper's second experiment: does an encoder compute negation and lexical entailment?"""
