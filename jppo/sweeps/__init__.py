"""Many runs in one program: planning them, running them and ranking them."""
