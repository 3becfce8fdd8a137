"""The saved forms of interventions: ours, pyvene's and pyreft's."""
