//! The one place that picks a limiter for each kind of limit.

use std::rc::Rc;

use super::bucket::Buckets;
use super::gate::Gates;
use super::leased::Leases;
use super::numbers::Numbers;
use super::pool::Pools;
use super::questions::Limiter;
use super::slots::Slots;
use super::usage::{Terms, Windows};
use crate::limit::{Gate, Holds, Lease, Tokens, Window};
use crate::policy::{Kind, Limit, Policy};
use crate::store::{Record, Store, Table};

/// One for each of the policy's limits. `worker` is a random number that tells this worker from every other.
pub fn limiters(policy: &Policy, store: &Rc<Store>, worker: u64) -> Vec<Box<dyn Limiter>> {
    let mut pools = Pools::new();
    let limiter = |(index, limit): (usize, &Limit)| {
        let site = Site { store, index, limit, id: limit.table_id(&policy.namespace) };
        let buckets = || Numbers::new(limit, |kind| if let Kind::Bucket(it) = kind { Some(*it) } else { None });
        Some(match &limit.kind {
            Kind::Bucket(_) if limit.fleet => Box::new(Leases::new(site.table(), buckets()?)) as Box<dyn Limiter>,
            Kind::Bucket(_) => Box::new(Buckets { table: site.table(), numbers: buckets()? }),
            Kind::Usage(usage) => Box::new(Windows {
                table: site.table(),
                terms: Terms {
                    numbers: Numbers::new(
                        limit,
                        |kind| if let Kind::Usage(it) = kind { Some(it.clone()) } else { None },
                    )?,
                    pool: super::pool::join(&mut pools, store, &policy.namespace, (index, limit), usage),
                    fleet: limit.fleet,
                },
                copies: Default::default(),
            }),
            Kind::Upstream(_) => Box::new(Gates {
                table: site.table(),
                numbers: Numbers::new(limit, |kind| kind.upstream().cloned())?,
                fleet: limit.fleet,
            }),
            Kind::Concurrency { .. } => {
                let max = |kind: &Kind| if let Kind::Concurrency { max } = kind { Some(*max) } else { None };
                Box::new(Slots::new(site.table(), Numbers::new(limit, max)?, worker))
            }
        })
    };
    policy.limits.iter().enumerate().map_while(limiter).collect()
}

/// The most bytes of shared data that a limit can take, whatever clients send.
pub fn worst_case_bytes(limit: &Limit, workers: u64) -> u64 {
    match limit.kind {
        Kind::Bucket(_) if limit.fleet => Table::<Lease>::worst_case(limit.max_keys, 1),
        Kind::Bucket(_) => Table::<Tokens>::worst_case(limit.max_keys, 1),
        Kind::Usage(_) => Table::<Window>::worst_case(limit.max_keys, 1),
        Kind::Upstream(_) => Table::<Gate>::worst_case(limit.max_keys, 1),
        Kind::Concurrency { max } => Table::<Holds>::worst_case(limit.max_keys, workers.min(max)),
    }
}

/// Where a limit keeps its state.
struct Site<'a> {
    store: &'a Rc<Store>,
    index: usize,
    limit: &'a Limit,
    id: u64,
}

impl Site<'_> {
    fn table<R: Record>(&self) -> Table<R> {
        Table::new(self.store, self.id, self.limit.max_keys, Some(self.index))
    }
}
