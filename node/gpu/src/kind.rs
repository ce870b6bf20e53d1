//! Turns a driver's model name into the type that people write.

/// Words that give the maker, brand or packaging, and do not tell models apart.
const BRANDS: [&str; 5] = ["nvidia", "geforce", "tesla", "amd", "instinct"];
const PACKAGING: [&str; 8] = ["pcie", "oam", "dgxs", "fhhl", "generation", "with", "design", "gpu"];

/// Models sold with more than one memory size, which some of their names leave out.
const SEVERAL_SIZES: [&str; 6] = ["p100", "v100", "a100", "a800", "h100", "h800"];

/// Lower-case words joined by hyphens, and never empty.
pub fn of_model(model: &str, memory_mib: Option<u64>) -> String {
    let model = model.to_ascii_lowercase().replace("(tm)", " ").replace("(r)", " ");
    let mut words: Vec<&str> = model.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    // AMD's boards follow the model with a long tail of part codes.
    if let Some(instinct) = words.iter().find(|word| is_numbered(word, "mi")) {
        return (*instinct).to_owned();
    }
    words.retain(|word| !(word.is_empty() || BRANDS.contains(word) || PACKAGING.contains(word)));
    words.retain(|word| !(word.starts_with("sxm") || word.starts_with("hbm")));
    match (words.as_slice(), memory_mib) {
        ([], _) => "gpu".to_owned(),
        ([family], Some(mib)) if SEVERAL_SIZES.contains(family) => format!("{family}-{}gb", mib.div_ceil(1024)),
        (["radeon", rest @ ..], _) if rest.len() > 1 => rest.join("-"),
        _ => words.join("-"),
    }
}

/// The profile at the end of a MIG instance's name, as in `NVIDIA A100-SXM4-40GB MIG 3g.20gb`.
pub fn mig_profile(model: &str) -> Option<String> {
    let profile = model.split_whitespace().skip_while(|word| *word != "MIG").nth(1)?;
    Some(profile.to_ascii_lowercase())
}

fn is_numbered(word: &str, prefix: &str) -> bool {
    word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn models_get_the_names_that_people_type() {
        for (model, memory_mib, kind) in [
            ("NVIDIA A100-SXM4-80GB", 81920, "a100-80gb"),
            ("NVIDIA A100 80GB PCIe", 81920, "a100-80gb"),
            ("A100-PCIE-40GB", 40536, "a100-40gb"),
            ("NVIDIA H100 80GB HBM3", 81559, "h100-80gb"),
            ("NVIDIA H100 PCIe", 81559, "h100-80gb"),
            ("NVIDIA H100 NVL", 95830, "h100-nvl"),
            ("NVIDIA H200", 143771, "h200"),
            ("NVIDIA GH200 144G HBM3e", 146831, "gh200-144g"),
            ("NVIDIA GeForce RTX 4090", 24564, "rtx-4090"),
            ("GeForce GTX 1080 Ti", 11264, "gtx-1080-ti"),
            ("NVIDIA GeForce RTX 3080 Laptop GPU", 16384, "rtx-3080-laptop"),
            ("NVIDIA RTX A6000", 49140, "rtx-a6000"),
            ("NVIDIA RTX 6000 Ada Generation", 49140, "rtx-6000-ada"),
            ("Quadro RTX 8000", 49152, "quadro-rtx-8000"),
            ("NVIDIA TITAN X (Pascal)", 12288, "titan-x-pascal"),
            ("Tesla V100-SXM2-32GB", 32768, "v100-32gb"),
            ("Tesla V100S-PCIE-32GB", 32768, "v100s-32gb"),
            ("Tesla T4", 15360, "t4"),
            ("NVIDIA L40S", 46068, "l40s"),
            ("AMD Instinct MI250X", 65520, "mi250x"),
            ("AMD INSTINCT MI200 (MCM) OAM LC MBA HPE C2", 65520, "mi200"),
            ("AMD Radeon(TM) RX 7900 XTX", 24560, "rx-7900-xtx"),
            ("AMD Radeon VII", 16368, "radeon-vii"),
            ("NVIDIA", 1, "gpu"),
        ] {
            assert_eq!(of_model(model, Some(memory_mib)), kind, "{model}");
        }
        assert_eq!(of_model("NVIDIA H100 PCIe", None), "h100");
    }

    #[test]
    fn a_mig_instance_is_named_by_its_profile() {
        for (model, profile) in [
            ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", Some("3g.20gb")),
            ("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb", Some("1c.3g.20gb")),
            ("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", Some("1g.10gb+me")),
            ("NVIDIA A100-SXM4-40GB MIG", None),
            ("NVIDIA A100-SXM4-40GB", None),
        ] {
            assert_eq!(mig_profile(model).as_deref(), profile, "{model}");
        }
    }

    proptest! {
        #[test]
        fn any_model_gives_plain_words(model in "(A100|Radeon|MI|sxm|[ -]|.){0,12}", memory_mib: Option<u64>) {
            for word in of_model(&model, memory_mib).split('-') {
                prop_assert!(!word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit()));
            }
        }
    }
}
