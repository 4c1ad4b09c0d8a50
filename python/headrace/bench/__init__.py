"""What `headrace bench` measures: `rows` lists the figures and `runner` takes them."""
