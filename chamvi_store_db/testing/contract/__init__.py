"""The contract suite: `suite` assembles it from one module for each topic. `samples` needs no pytest."""
