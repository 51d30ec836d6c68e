"""Speech to text: from a recording to windows, requests and timed segments."""
