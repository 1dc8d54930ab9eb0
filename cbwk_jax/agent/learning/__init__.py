"""An agent's policy: compiling its steps, and preparing the outcomes that it learns from."""
