"""Those who act without learning: a plain function, and a trained policy that is frozen."""
