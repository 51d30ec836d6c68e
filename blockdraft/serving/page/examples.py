"""Texts to try."""

# ruff: noqa: RUF001

# The keys are ISO 639-1 codes. Each text is one long sentence, on which drafting gains most.
SENTENCES = {
    "de": "Die Fähre zur Insel legt um zwölf Uhr ab, und Fahrkarten gibt es im Hafen oder an Bord.",
    "en": (
        "The city council has decided to build a new bridge over the river, because the old one is too "
        "narrow for buses and has been closed to traffic since last winter."
    ),
    "es": "El barco a la isla sale a mediodía, y los billetes se venden en el puerto o a bordo.",
    "fr": "Le bateau pour l'île part à midi, et les billets sont vendus au port ou à bord.",
    "it": "Il traghetto per l'isola parte a mezzogiorno, e i biglietti si comprano al porto o a bordo.",
    "ja": "島へのフェリーは正午に出発し、切符は港か船内で買うことができます。",
    "nl": "De veerboot naar het eiland vertrekt om twaalf uur, en kaartjes zijn te koop in de haven.",
    "pt": "O barco para a ilha sai ao meio-dia, e os bilhetes são vendidos no porto ou a bordo.",
    "ro": "Feribotul spre insulă pleacă la prânz, iar biletele se vând în port sau la bord.",
    "ru": "Паром на остров отправляется в полдень, а билеты продаются в порту или на борту.",
    "zh": "开往小岛的渡轮中午出发，船票可以在港口或船上购买。",
}

ARTICLE = (
    "The town of Marlow Bay will replace its two diesel ferries with electric boats next spring, the "
    "council said on Tuesday. The new boats will carry 180 passengers each and cut the crossing to the "
    "island from 35 minutes to 25. They will be charged at the harbour between trips, with power from a "
    "wind farm on the coast. The project will cost 14 million pounds, half of which comes from a national "
    "grant. Islanders have complained for years that the old ferries break down in winter, when they are "
    "needed most. The council has promised that fares will not rise for three years. One of the old ferries "
    "will be kept as a spare, and the other will become a museum."
)
