"""Every private PyTorch API that flexgrad uses, so that a new torch release breaks one file."""
