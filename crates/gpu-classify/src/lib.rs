//! Tells what an accelerator failure means, and whether a smaller batch can help.
