//! Whom an export is for: the devices that have reported, and those that never may.

use crate::control::deployment::delivery::PLATFORMS;
use crate::control::error::OpResult;
use crate::control::identity::tokens;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::for_each;
use crate::control::store::records;
use crate::control::store::value::StoredValue;
use crate::protocol::enroll::TokenId;
use crate::protocol::keys::Key;
use crate::protocol::labels::{ARCH, DEVICE_ID, Labels, OS};
use crate::protocol::names::DeviceId;
use crate::protocol::plan::Entry;
use crate::protocol::record::DeviceRecord;
use crate::protocol::selector::Selector;
use crate::sys::clock;
use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Record {
    pub id: DeviceId,
    pub record: DeviceRecord,
    pub stored: StoredValue,
    /// Otherwise it has never reported, and only its own config could say. Its secrets then stay out.
    pub is_selected: bool,
}

pub(super) struct Audience<'a> {
    selector: &'a Selector,
    /// How many of the devices that have reported.
    pub devices: usize,
    pub tokens: BTreeMap<TokenId, Labels>,
    pub records: Vec<Record>,
    pub platforms: BTreeSet<String>,
    /// Of those, the ones that a device has or that were asked for.
    pub sure_platforms: BTreeSet<String>,
    /// Of all of them.
    labels: BTreeSet<Labels>,
}

fn over(under: &Labels, over: &Labels) -> Labels {
    under.clone().into_iter().chain(over.clone()).collect()
}

impl<'a> Audience<'a> {
    /// Without `platforms`, a device that is not known yet may have any.
    pub(super) async fn of(
        fleet: &LiveFleet,
        selector: &'a Selector,
        platforms: &[String],
    ) -> OpResult<Self> {
        let (bucket, members) =
            (&fleet.bucket, Vec::from_iter(fleet.snapshot().selected(selector)));
        let possible = if platforms.is_empty() {
            PLATFORMS.map(String::from).into()
        } else {
            platforms.to_vec()
        };
        let built_in = possible.iter().map(|platform| {
            let arch = platform.split('/').next().unwrap_or_default();
            Labels::from([(ARCH.into(), arch.into()), (OS.into(), "linux".into())])
        });
        // Devices that have no labels but what the selector asks for, and then those that a token makes of them.
        let examples = selector.examples();
        let plain = Vec::from_iter(
            built_in.flat_map(|own| examples.iter().map(move |one| over(&own, one))),
        );
        let (mut unknown, mut tokens, mut expects_more) =
            (plain.clone(), BTreeMap::new(), members.is_empty());
        let now = clock::unix_millis(fleet.watch.now());
        for (id, token) in
            tokens::list(bucket).await?.into_iter().filter(|(_, one)| one.spent(now).is_none())
        {
            let own = Vec::from_iter(
                plain
                    .iter()
                    .map(|one| over(one, &token.labels))
                    .filter(|one| selector.matches(one)),
            );
            expects_more |= selector.matches(&token.labels);
            tokens.extend((!own.is_empty()).then_some((id, token.labels)));
            unknown.extend(own);
        }
        let chosen = BTreeSet::from_iter(members.iter().map(|member| member.id()));
        let ids = records::ids(bucket, None).await?.into_iter();
        let ids = ids.filter(|id| chosen.contains(id) || fleet.watch.view.device(id).is_none());
        let read = for_each(ids, |id| async move {
            Ok(bucket
                .get_as_stored::<DeviceRecord>(Key::Device(id.clone()))
                .await?
                .map(|found| (id, found)))
        });
        let (mut records, mut labels) = (Vec::new(), BTreeSet::new());
        for (id, (record, stored)) in read.await?.into_iter().flatten() {
            let own = Labels::from([(DEVICE_ID.into(), id.to_string())]);
            let mut known =
                tokens.values().chain([&own]).map(|given| record.relabel(over(given, &own)));
            let is_selected = chosen.contains(&id) || known.any(|labels| selector.matches(&labels));
            if !chosen.contains(&id) {
                labels.extend(unknown.iter().map(|one| record.relabel(over(one, &own))));
            }
            records.push(Record { id, record, stored, is_selected });
        }
        labels.extend(
            unknown
                .into_iter()
                .chain(members.iter().map(|member| member.labels.clone().into_owned())),
        );
        labels.retain(|labels| selector.matches(labels));
        let own = members.iter().filter_map(|member| member.platform().map(String::from));
        let sure_platforms = BTreeSet::from_iter(own.chain(platforms.to_vec()));
        let platforms =
            possible.into_iter().filter(|_| expects_more).chain(sure_platforms.clone()).collect();
        Ok(Self {
            selector,
            devices: members.len(),
            tokens,
            records,
            platforms,
            sure_platforms,
            labels,
        })
    }

    /// Whether one of them may run a version of it, or all that would are among them.
    pub(super) fn needs(&self, entry: &Entry) -> bool {
        let mut examples = entry.versions().flat_map(|version| version.selector.examples());
        self.labels.iter().any(|labels| entry.concerns(labels))
            || examples.any(|labels| self.selector.matches(&labels))
    }
}
