"""A small task for lm-evaluation-harness that needs no download: which city is a country's capital?"""

import json

import yaml

_CITIES = """\
France Paris Lyon Nice; Germany Berlin Munich Hamburg; Italy Rome Milan Naples; Spain Madrid Barcelona Seville;
Portugal Lisbon Porto Braga; Poland Warsaw Krakow Gdansk; Norway Oslo Bergen Trondheim; Austria Vienna Graz Salzburg;
Sweden Stockholm Gothenburg Uppsala; Finland Helsinki Tampere Turku; Greece Athens Patras Thessaloniki;
Turkey Ankara Istanbul Izmir; Switzerland Bern Zurich Geneva; Australia Canberra Sydney Melbourne;
Canada Ottawa Toronto Vancouver; Japan Tokyo Osaka Kyoto; China Beijing Shanghai Wuhan; Egypt Cairo Alexandria Luxor;
Morocco Rabat Casablanca Marrakesh; Nigeria Abuja Lagos Kano; Kenya Nairobi Mombasa Kisumu; Peru Lima Cusco Arequipa;
Pakistan Islamabad Karachi Lahore; Vietnam Hanoi Hue Haiphong; Ecuador Quito Guayaquil Cuenca;
Tanzania Dodoma Arusha Mwanza; Kazakhstan Astana Almaty Shymkent; Croatia Zagreb Split Dubrovnik;
Ireland Dublin Cork Galway; Ghana Accra Kumasi Tamale
"""


def save_capitals_task(folder):
    """Returns the folder, which holds the task `capitals`."""
    folder.mkdir()
    rows = ({"country": country, "cities": cities} for country, *cities in map(str.split, _CITIES.split(";")))
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "capitals.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": "capitals", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "The capital of {{country}} is"}
    task |= {"doc_to_choice": "cities", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
    (folder / "capitals.yaml").write_text(yaml.safe_dump(task))
    return folder
