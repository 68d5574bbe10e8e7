//! A set of rules, and the order in which the parts of a failure are consulted.

use std::any::Any;
use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};
use std::{env, fmt};

use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::registry::backends;
use gpu_core::{Error, ErrorClassifier, ErrorKind, Result, display_size};

use crate::Scanner;
use crate::format::Weight;
use crate::rulebook::{Builder, Origin, Rulebook};
use crate::typed::{self, CodeTable};

const NEUTRAL_RULES: [&str; 8] = [
    include_str!("rules/structure.toml"),
    include_str!("rules/words.toml"),
    include_str!("rules/sizes.toml"),
    include_str!("rules/memory.toml"),
    include_str!("rules/suspected.toml"),
    include_str!("rules/limits.toml"),
    include_str!("rules/faults.toml"),
    include_str!("rules/portable.toml"),
];
/// Names users' rules files, separated as in `PATH`.
const RULES_VARIABLE: &str = "HEADROOM_RULES";
/// The automaton takes a few hundred bytes for each byte of a phrase.
const MAX_RULES_BYTES: usize = 256 << 10;

/// Classifies failures by rules.
///
/// It is cheap to make and to clone. The rules are compiled when text is first read, once for
/// all clones.
#[derive(Clone)]
pub struct Classifier {
    files: Vec<(Origin, Cow<'static, str>)>,
    codes: Vec<CodeTable>,
    /// The classifiers that are not made of rules.
    others: Vec<Arc<dyn ErrorClassifier>>,
    book: Arc<OnceLock<Rulebook>>,
}

impl Classifier {
    /// A classifier with the vendor-neutral rules.
    pub fn new() -> Self {
        let files = NEUTRAL_RULES.map(|text| (Origin::Neutral, text.into())).into();
        Self { files, codes: Vec::new(), others: Vec::new(), book: Arc::default() }
    }

    /// The neutral rules, those of every backend in this program, and the files that the
    /// environment variable `HEADROOM_RULES` names. A file that cannot be used is logged and
    /// left out.
    pub fn for_program() -> Self {
        static PROGRAM: LazyLock<Classifier> = LazyLock::new(|| {
            let backends = backends().unwrap_or_default();
            let theirs = backends.iter().filter_map(|backend| backend.classifier());
            let paths = env::var_os(RULES_VARIABLE).unwrap_or_default();
            let paths = env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty());
            paths.fold(
                theirs.fold(Classifier::new(), Classifier::with_classifier),
                |known, path| {
                    known.clone().with_rules_file(path).unwrap_or_else(|error| {
                        tracing::warn!("{RULES_VARIABLE} is ignored in part: {error}");
                        known
                    })
                },
            )
        });
        PROGRAM.clone()
    }

    /// The classifier of a backend: the neutral rules, its own, and the meaning of its codes.
    ///
    /// A mistake in `rules` is only logged, so give them to [`with_rules`](Self::with_rules) in a
    /// test.
    pub fn for_backend(
        name: &'static str,
        rules: &'static str,
        kind_of: fn(i64) -> ErrorKind,
    ) -> Self {
        let mut classifier = Self::new();
        classifier.files.push((Origin::Backend, rules.into()));
        classifier.codes.push((name, kind_of));
        classifier
    }

    /// Adds a user's rules, given as TOML. On a line that they match, they win over the others.
    ///
    /// ```
    /// # use gpu_core::classify::{Class, Failure};
    /// let classifier = gpu_classify::Classifier::new().with_rules(
    ///     r#"
    ///     [[rule]]
    ///     name = "tile-cache"
    ///     class = "device_oom"
    ///     any = ["tile cache is full"]
    ///     "#,
    /// )?;
    /// let failure = Failure::default().with_stderr(b"render: TILE_CACHE_IS_FULL");
    /// assert_eq!(classifier.verdict(&failure).class, Class::DeviceOom);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    pub fn with_rules(mut self, rules: &str) -> Result<Self> {
        if rules.len() > MAX_RULES_BYTES {
            let limit = display_size(MAX_RULES_BYTES as u64);
            return Err(Error::invalid_input(format!("rules may take {limit} at most")));
        }
        self.builder().add(rules, Origin::User).map_err(Error::invalid_input)?;
        self.files.push((Origin::User, rules.to_owned().into()));
        Ok(Self { book: Arc::default(), ..self })
    }

    /// Adds the rules in the file at `path`, as [`with_rules`](Self::with_rules) does.
    pub fn with_rules_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let fail = |cause: &dyn fmt::Display| {
            Error::invalid_input(format!("cannot use the rules in {}: {cause}", path.display()))
        };
        let read = |file: File| io::read_to_string(file.take(MAX_RULES_BYTES as u64 + 1));
        let rules = File::open(path).and_then(read).map_err(|cause| fail(&cause))?;
        self.with_rules(&rules).map_err(|cause| fail(&cause))
    }

    /// Joins another classifier to this one.
    ///
    /// The rules of a `Classifier` merge with these, so that a log is still read once. Any other
    /// kind is asked as well, and decides unless the rules name a definite cause and it does not.
    #[must_use]
    pub fn with_classifier(mut self, other: Arc<dyn ErrorClassifier>) -> Self {
        let Some(rules) = (other.as_ref() as &dyn Any).downcast_ref::<Self>() else {
            self.others.push(other);
            return self;
        };
        let own = rules.files.iter().filter(|(origin, _)| *origin != Origin::Neutral);
        self.files.extend(own.cloned());
        self.codes.extend(&rules.codes);
        self.others.extend(rules.others.iter().cloned());
        Self { book: Arc::default(), ..self }
    }

    /// Compiles the rules now, for this classifier and its clones, if they are not compiled yet.
    ///
    /// That takes some megabytes, which a process may not have at its first failure. From then
    /// on, a verdict on an error of ordinary size needs only a few kilobytes.
    pub fn compile(&self) {
        self.book();
    }

    /// Starts to read a log that arrives bit by bit.
    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.clone())
    }

    /// The verdict on `failure`. If nothing in it is recognised, its class is [`Class::Other`] and
    /// its rule is `unrecognised`.
    pub fn verdict(&self, failure: &Failure<'_>) -> Verdict {
        let verdict = typed::classify(&self.codes, failure).unwrap_or_else(|| self.read(failure));
        self.consult_others(verdict, failure)
    }

    fn read(&self, failure: &Failure<'_>) -> Verdict {
        let mut messages: Vec<_> = failure.causes().map(ToString::to_string).collect();
        messages.reverse();
        // An error that names its own cause is believed over whatever else reached stderr.
        if !messages.is_empty() && !failure.stderr.is_empty() {
            let alone = self.scanner().conclude(&messages, None);
            if alone.root_cause().is_some_and(|kept| kept.finding.weight >= Weight::Vague) {
                return alone.verdict(self.book());
            }
        }
        let mut scanner = self.scanner();
        scanner.feed(failure.stderr);
        scanner.conclude(&messages, failure.status).verdict(self.book())
    }

    pub(crate) fn consult_others(&self, ours: Verdict, failure: &Failure<'_>) -> Verdict {
        let definite = |v: &Verdict| !matches!(v.class, Class::Other | Class::SuspectedOom);
        let theirs = self.others.iter().filter_map(|other| other.classify(failure));
        match theirs.min_by_key(|verdict| !definite(verdict)) {
            Some(theirs) if definite(&theirs) || !definite(&ours) => theirs,
            _ => ours,
        }
    }

    pub(crate) fn has_others(&self) -> bool {
        !self.others.is_empty()
    }

    pub(crate) fn book(&self) -> &Rulebook {
        self.book.get_or_init(|| self.builder().finish())
    }

    fn builder(&self) -> Builder {
        let mut builder = Builder::new();
        for (origin, text) in &self.files {
            if let Err(error) = builder.add(text, *origin) {
                tracing::error!(error, "a backend's classifier rules are not valid");
            }
        }
        builder
    }
}

impl ErrorClassifier for Classifier {
    fn classify(&self, failure: &Failure<'_>) -> Option<Verdict> {
        Some(self.verdict(failure))
            .filter(|verdict| verdict.class != Class::Other || !verdict.evidence.is_empty())
    }
}

impl Default for Classifier {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backends: Vec<_> = self.codes.iter().map(|(backend, _)| backend).collect();
        f.debug_struct("Classifier").field("backends", &backends).finish_non_exhaustive()
    }
}
