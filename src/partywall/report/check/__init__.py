"""The words of `partywall check`: what a policy closes and what it costs, with a file for each control."""
