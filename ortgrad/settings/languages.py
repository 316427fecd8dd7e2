"""How a decoder's text starts and ends, which in a multilingual model names its language."""

from typing import Any

from gradient_builders.errors import quoted
from ortgrad.settings.configs import Configs
from ortgrad.settings.tokenizer import Tokenizer

# For each family of translation models: how it spells a language's token, and its usual source.
_TRANSLATORS = {
    "nllb": ("{}", "eng_Latn"),
    "m2m100": ("__{}__", "en"),
    "mbart": ("{}", "en_XX"),
    "mbart50": ("{}", "en_XX"),
}
# Whisper's files name a language by its code, or in English.
_WHISPER_LANGUAGES = """
afrikaans=af, albanian=sq, amharic=am, arabic=ar, armenian=hy, assamese=as, azerbaijani=az,
bashkir=ba, basque=eu, belarusian=be, bengali=bn, bosnian=bs, breton=br, bulgarian=bg, burmese=my,
cantonese=yue, castilian=es, catalan=ca, chinese=zh, croatian=hr, czech=cs, danish=da, dutch=nl,
english=en, estonian=et, faroese=fo, finnish=fi, flemish=nl, french=fr, galician=gl, georgian=ka,
german=de, greek=el, gujarati=gu, haitian=ht, haitian creole=ht, hausa=ha, hawaiian=haw, hebrew=he,
hindi=hi, hungarian=hu, icelandic=is, indonesian=id, italian=it, japanese=ja, javanese=jw,
kannada=kn, kazakh=kk, khmer=km, korean=ko, lao=lo, latin=la, latvian=lv, letzeburgesch=lb,
lingala=ln, lithuanian=lt, luxembourgish=lb, macedonian=mk, malagasy=mg, malay=ms, malayalam=ml,
maltese=mt, mandarin=zh, maori=mi, marathi=mr, moldavian=ro, moldovan=ro, mongolian=mn, myanmar=my,
nepali=ne, norwegian=no, nynorsk=nn, occitan=oc, panjabi=pa, pashto=ps, persian=fa, polish=pl,
portuguese=pt, punjabi=pa, pushto=ps, romanian=ro, russian=ru, sanskrit=sa, serbian=sr, shona=sn,
sindhi=sd, sinhala=si, sinhalese=si, slovak=sk, slovenian=sl, somali=so, spanish=es, sundanese=su,
swahili=sw, swedish=sv, tagalog=tl, tajik=tg, tamil=ta, tatar=tt, telugu=te, thai=th, tibetan=bo,
turkish=tr, turkmen=tk, ukrainian=uk, urdu=ur, uzbek=uz, valencian=ca, vietnamese=vi, welsh=cy,
yiddish=yi, yoruba=yo
"""
_WHISPER_CODES = dict(x.strip().split("=") for x in _WHISPER_LANGUAGES.split(","))
WHISPER_START, NO_TIMESTAMPS = "<|startoftranscript|>", "<|notimestamps|>"


def decoder_settings(tokenizer: Tokenizer, configs: Configs) -> dict[str, Any]:
    """Fields of `TextSettings`. The tokenizer's definition gets the source language's token."""
    found: dict[str, Any] = {"decoder_start": configs.token_ids("decoder_start_token")[:1] or ()}
    eos = tokenizer.special_tokens.get("eos_token", "")
    if eos in tokenizer.ids and tokenizer.family in _TRANSLATORS:
        return found | _translation(tokenizer, configs, eos)
    if eos in tokenizer.ids and tokenizer.family == "whisper" and WHISPER_START in tokenizer.ids:
        return found | _transcription(tokenizer, configs, eos)
    return found


def language_code(family: str, token: str) -> str | None:
    """What a translation model's `tgt_lang` is for this token."""
    if family not in _TRANSLATORS:
        return None
    before, after = _TRANSLATORS[family][0].split("{}")
    return token.removeprefix(before).removesuffix(after) if "_" in token else None


def _translation(tokenizer: Tokenizer, configs: Configs, eos: str) -> dict[str, Any]:
    config, ids, family = tokenizer.config, tokenizer.ids, tokenizer.family
    spelling, usual = _TRANSLATORS[family]
    comes_last = family == "mbart" or config.get("legacy_behaviour", bool, False)

    def around(language: str) -> tuple[list[str], list[str]]:
        return ([], [eos, language]) if comes_last else ([language], [eos])

    if (source := spelling.format(config.get("src_lang", str, usual))) in ids:
        tokenizer.definition.surround(*around(source))
    named = config.get("tgt_lang", str)
    served = configs.token_ids("decoder_start_token" if family == "mbart" else "forced_bos_token")
    languages = (x for x in tokenizer.definition.tokens(served) if language_code(family, x))
    target = spelling.format(named) if named else next(languages, "")
    if target not in ids:
        start, end = (source, [eos, source]) if family == "mbart" else (eos + source, [eos])
        return {
            "target_suffix": [ids[x] for x in end if x in ids],
            "target_problem": _problem(named, start),
        }
    prefix, suffix = ([ids[token] for token in tokens] for tokens in around(target))
    found = {"target_prefix": prefix, "target_suffix": suffix}
    # mBART's decoder starts with the last token of its target, whatever the config says.
    return found | {"decoder_start": suffix[-1:]} if family.startswith("mbart") else found


def _transcription(tokenizer: Tokenizer, configs: Configs, eos: str) -> dict[str, Any]:
    config, generation, ids = tokenizer.config, configs.generation, tokenizer.ids
    named, task = config.get("language", str), config.get("task", str)
    if not named and isinstance(named := generation.values.get("language"), str):
        task = task or generation.get("task", str, "transcribe")
    language = named.lower().strip("<|>") if isinstance(named, str) else None
    prefix = [WHISPER_START]
    prefix += [f"<|{x}|>" for x in (_WHISPER_CODES.get(language or "", language), task) if x]
    prefix += [] if config.get("predict_timestamps", bool) else [NO_TIMESTAMPS]
    known = [token for token in prefix if token in ids]
    tokenizer.definition.surround(known, [eos])
    found: dict[str, Any] = {"target_prefix": [ids[x] for x in known], "target_suffix": [ids[eos]]}
    is_unknown = language and any(token not in ids for token in prefix[1:2])
    if is_unknown or (not language and generation.get("is_multilingual", bool)):
        start = f"{WHISPER_START}<|en|><|transcribe|>{NO_TIMESTAMPS}"
        found["target_problem"] = _problem(language, start)
    return found


def _problem(named: str | None, example: str) -> str:
    fault = f"name {quoted(named)}, which has no token" if named else "do not say which"
    return (
        f"The model writes several languages, and its files {fault}. Give the tokens that its "
        f'text starts with as decoder_start (--decoder-start), such as "{example}".'
    )
