"""What is measured on stored runs, its figures, and the page that shows them."""
