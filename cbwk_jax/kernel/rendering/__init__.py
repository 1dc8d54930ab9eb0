"""Writing a plan as LLVM IR, in the parts that all targets share."""
