"""What is done with a run or a policy: evaluating, recording, drawing, plotting and exporting."""
