"""Rules for subgraphs and sequences. docs/control-flow.md tells what each operator becomes."""
