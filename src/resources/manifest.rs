//! Manifests as text. Apart from the users file, nothing else is read as YAML.

use std::{
    fs::{self, File},
    io::{self, Read},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use kube::{
    ResourceExt,
    api::ObjectMeta,
    core::cel::{CompiledSchema, Validator, compile_schema},
};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_yaml::Value;

use super::{ConsumerGroup, Kind, Topic, syntax, text};
use crate::model::{
    limits::MIB,
    names::{is_plain, quoted},
};

const FILE_BYTES: usize = 16 * MIB;
const API_VERSION: &str = "orderlymq.io/v1alpha1";

/// The resources of some manifests. Each has a name, and none has a namespace.
#[derive(Debug, Default)]
pub struct Manifests {
    pub topics: Vec<Topic>,
    pub groups: Vec<ConsumerGroup>,
}

/// A resource's root, which unlike the derived one refuses misspelt fields.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Document<Spec> {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

impl Manifests {
    /// Reads files, the YAML and JSON files of folders, and standard input for `-`.
    pub fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut manifests = Self::default();
        for path in paths {
            for file in files(path).with_context(|| path.display().to_string())? {
                text_of(&file).and_then(|text| manifests.parse(&text)).with_context(|| file.display().to_string())?;
            }
        }
        Ok(manifests)
    }

    /// Adds the documents of `text`.
    pub fn parse(&mut self, text: &str) -> anyhow::Result<()> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // Each document is read twice: for its kind, and then as that kind, so that errors keep their line.
        let documents = serde_yaml::Deserializer::from_str(text).zip(serde_yaml::Deserializer::from_str(text));
        for (number, (first, again)) in (1..).zip(documents) {
            let outline = Value::deserialize(first).map_err(|error| syntax::explain(&error, text))?;
            self.add(&outline, again).with_context(|| format!("document {number}"))?;
        }
        Ok(())
    }

    fn add<'de>(
        &mut self,
        outline: &Value,
        document: impl Deserializer<'de, Error = serde_yaml::Error>,
    ) -> anyhow::Result<()> {
        let field = |name| outline[name].as_str().unwrap_or_default();
        match (field("apiVersion"), field("kind")) {
            _ if outline.is_null() => {}
            (API_VERSION, "Topic") => self.topics.push(named(document, Topic::new)?),
            (API_VERSION, "ConsumerGroup") => self.groups.push(named(document, ConsumerGroup::new)?),
            ("v1", "List") => {
                for (index, item) in outline["items"].as_sequence().into_iter().flatten().enumerate() {
                    self.add(item, item).with_context(|| format!("items[{index}]"))?;
                }
            }
            (version, kind) => bail!(
                "found kind {} of apiVersion {}; expected Topic or ConsumerGroup of {API_VERSION}",
                quoted(kind),
                quoted(version)
            ),
        }
        Ok(())
    }
}

fn named<'de, Spec: DeserializeOwned, K>(
    document: impl Deserializer<'de, Error = serde_yaml::Error>,
    new: fn(&str, Spec) -> K,
) -> anyhow::Result<K> {
    let Document { metadata, spec, .. } = Document::deserialize(document)?;
    let name = metadata.name.unwrap_or_default();
    ensure!(
        (1..=253).contains(&name.len()) && is_plain(&name),
        "metadata.name: {} is not a name; use up to 253 letters, digits or _-.%|",
        quoted(&name)
    );
    Ok(new(&name, spec))
}

fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
    });
    files.sort();
    Ok(files)
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= FILE_BYTES, "larger than {} MiB; split it into several files", FILE_BYTES / MIB);
    text::decode(&bytes)
}

/// A kind's CEL rules, compiled, for checking resources as the API server would.
pub struct Rules<K> {
    schema: CompiledSchema,
    validator: Validator,
    kind: PhantomData<K>,
}

impl<K: Kind> Rules<K> {
    pub fn compile() -> Self {
        let schema = serde_json::json!(K::definition().spec.versions[0].schema);
        Self { schema: compile_schema(&schema["openAPIV3Schema"]), validator: Validator::new(), kind: PhantomData }
    }

    /// Checks `resource` as a change of `old`, or as new.
    pub fn check(&self, resource: &K, old: Option<&K>) -> anyhow::Result<()> {
        let (new, old) = (serde_json::json!(resource), old.map(|old| serde_json::json!(old)));
        self.validator.validate_compiled(&self.schema, &new, old.as_ref()).map_err(|errors| {
            let errors: Vec<_> = errors.as_slice().iter().map(ToString::to_string).collect();
            anyhow::anyhow!("{}/{} is invalid: {}", K::QUALIFIED, resource.name_any(), errors.join("; "))
        })
    }
}

pub fn to_yaml(value: &impl Serialize) -> String {
    serde_yaml::to_string(value).expect("resources are plain data")
}
