"""Review prefixes of neutral sentiment. The held-out and training prompts have no subject in common."""

TEMPLATES = ["{} was", "I thought {} was", "Overall, {} felt", "To be honest, {}", "My review: {} is", "In the end, {}"]
TRAINING_SUBJECTS = """
    the movie, the hotel, this book, the food, the service, the concert, this phone, the flight, the ending, the acting,
    the course, this game, the coffee, our room, the sequel, the album, the meeting, the trip, this laptop, the pizza,
    the lecture, the show, the plot, the weather, the party, this app, the tour, the soup, the script, my week,
    the interview, the beach, the update, the cast, this car, the dinner, the festival, the novel, the match, the staff
"""
HELD_OUT_SUBJECTS = """
    the museum, this camera, the breakfast, the documentary, our holiday, the workshop, the dessert, the soundtrack
"""


def _create_prompts(subjects: str) -> list[str]:
    texts = [template.format(subject.strip()) for subject in subjects.split(",") for template in TEMPLATES]
    return [text[0].upper() + text[1:] for text in texts]


TRAINING_PROMPTS = _create_prompts(TRAINING_SUBJECTS)
HELD_OUT_PROMPTS = _create_prompts(HELD_OUT_SUBJECTS)
